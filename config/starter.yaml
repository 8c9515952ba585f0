# A cavcore study. Run it with: cavcore run study.yaml
# Paths are relative to the working directory.

name: my-study                 # results go to results/my-study/

model:
  source: timm                 # timm, torchvision, huggingface, python, keras, train or activations
  name: resnet50.tv_in1k       # for python: model.py:build, with `weights` and `preprocess`

layers: [layer3]               # `cavcore layers study.yaml` lists them
# pooling: mean                # flatten, mean, max, cls or last

# An example set is a directory of images, a .txt file of texts, a table or a .npy file.
random: photos/random          # the random pool: a few hundred or more typical inputs
concepts:
  striped: textures/striped    # 50 or more examples for each concept
  # marked: {path: marked, negatives: plain, paired: true}   # pairs are the most reliable
  # grey: {edit: "edits.py:grey"}
  # older: {path: people.csv, where: {age: {min: 60}}}
  # ruler: {path: scans.csv, image_column: file, where: {ruler: yes}, adjust_for: [site]}
  # male: {words: {he: she, his: her}}                       # for texts
classes:
  zebra: {index: 340, path: photos/zebra}   # or `label: zebra`; only TCAV scores need the path

# These keys are optional, and are shown with their defaults.
# seed: 0
# effects: {add_to: auto, examples: 64, negligible: auto}
# cav: {methods: [logistic, hinge, dom], n_random: 50, runs: 20}
# significance: {permutations: auto, level: 0.05}
# variability: {n_random: [10, 20, 50, 100, 200, 300], draws: 10, repeats: 10}
# precision: {margin: 0.05, cosine: 0.95}
# figures: {formats: [png, pdf], dpi: 150}
