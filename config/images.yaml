# The paper's image experiment: does ResNet-50 use stripes to recognise zebras?
# It downloads 1.1 GB, for research use only; docs/paper.md credits the data.
# If you have already unpacked an archive, give its directory in place of its url and sha256. To use
# other images, replace the `download:` paths. Only the archives that the study uses are downloaded.
name: images
model: {source: timm, name: resnet50.tv_in1k}
layers: [layer2, layer3]
random: {path: "download:imagenette/imagenette2-320/train", limit: 1000}
concepts:
  striped: download:dtd/dtd/images/striped
  zigzagged: download:dtd/dtd/images/zigzagged
  dotted: download:dtd/dtd/images/dotted
classes:
  zebra: {index: 340, path: "download:zebras/horse2zebra/trainB", limit: 200}
variability:
  n_random: [10, 20, 50, 100, 200]
downloads:
  dtd:
    url: https://www.robots.ox.ac.uk/~vgg/data/dtd/download/dtd-r1.0.1.tar.gz
    sha256: e42855a52a4950a3b59612834602aa253914755c95b0cff9ead6d07395f8e205
  zebras:
    url: https://efrosgans.eecs.berkeley.edu/cyclegan/datasets/horse2zebra.zip
    sha256: a74d9d392eecca9966b51287a76ca126af473d9de4f3e8fc0e9cda08fa1730a1
  imagenette:
    url: https://s3.amazonaws.com/fast-ai-imageclas/imagenette2-320.tgz
    sha256: 569b4497c98db6dd29f335d1f109cf315fe127053cedf69010d047f0188e158c
