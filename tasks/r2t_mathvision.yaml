include: _common.yml
task: r2t_mathvision
dataset_name: mathvision
class: !function r2t_lmeval.harness.task.MathVisionTask
doc_to_image: image
