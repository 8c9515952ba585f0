# Two small models classify squares and circles. One of them has learned that a yellow sticker means
# "square". The study needs no download; docs/repair.md is its tutorial.
name: shortcut
models:
  suspect: {source: python, name: "cavcore.shapes:shortcut_model"}
  clean: {source: python, name: "cavcore.shapes:clean_model"}
layers: [block3, block4]
random: bundled:shapes
concepts:
  sticker: {edit: "cavcore.shapes:sticker"}
  grey: {edit: "cavcore.shapes:grey"}
classes:
  square: {index: 1, path: "bundled:shapes/square"}
# The tutorial uses only the findings, so few CAVs are fitted.
cav: {methods: [dom], runs: 10}
significance: {relative: false}
variability: {n_random: [10, 20, 50], repeats: 3}
