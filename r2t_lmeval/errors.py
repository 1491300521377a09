"""The error that users are meant to read, and the wording of the common ones."""

import difflib
import math
from collections.abc import Iterable


class R2TError(Exception):
    """A fault in the input or the set-up. Its message names the cause and the cure, and needs no traceback."""


def check_choice(kind: str, value: object, choices: Iterable[str]) -> None:
    """Refuse a `value` that is none of the `choices`, suggesting the nearest."""
    known = list(choices)
    if value in known:
        return
    nearest = difflib.get_close_matches(str(value).lower(), known, n=1)
    listing = f"Use one of: {', '.join(known)}." if len(known) < 30 else "Check its spelling."
    cure = f"Did you mean {nearest[0]!r}?" if nearest else listing
    raise R2TError(f"Unknown {kind} {value!r}. {cure}")


def check_count(name: str, value: object, lowest: int, highest: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or not lowest <= value <= highest:
        limit = f"of at least {lowest}" if highest == math.inf else f"from {lowest} to {highest}"
        raise R2TError(f"{name} must be a whole number {limit}, not {value!r}.")


def hub_error(name: str, error: BaseException, alternative: str) -> R2TError:
    """Return the error for a model or data set that the Hub did not give. `alternative` completes "Or ..."."""
    # The libraries report a 403 or a 429 as a fault of the connection, and keep the real one as its cause.
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    kinds = {type(each).__name__ for each in chain}
    statuses = {getattr(getattr(each, "response", None), "status_code", None) for each in chain}
    reason = " ".join(str(error).split())[:400]
    failed = f"Cannot load {name} from the Hugging Face Hub ({type(error).__name__}: {reason})."
    if 429 in statuses:
        message = (
            f"The Hugging Face Hub's rate limit was reached while loading {name} (429). Wait five minutes, or raise "
            "the limit with `hf auth login` or HF_TOKEN. If it was downloaded before, set HF_HUB_OFFLINE=1."
        )
    elif "GatedRepoError" in kinds or "gated dataset" in reason or "gated repo" in reason:
        message = (
            f"{name} is gated. Accept its terms on its Hugging Face Hub page, then run `hf auth login` or set HF_TOKEN."
        )
    elif 403 in statuses:
        message = (
            f"The Hugging Face Hub does not let your token read {name} (403). If the token is fine-grained, give "
            "it read access to public gated repositories in its settings, or use a read token."
        )
    elif "DatasetNotFoundError" in kinds or statuses & {401, 404}:
        message = f"{failed} Check its name and revision, and that your token is valid."
    else:
        message = f"{failed} Check the connection."
    return R2TError(f"{message} Or {alternative}.")
