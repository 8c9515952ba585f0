# The paper's text experiment, on a convolutional classifier that the study trains.
# The data are those of imdb.yaml.
name: imdb_cnn
model: {source: train, name: text_cnn, target: folder}
layers: [convs.1, convs.2]
pooling: max
random:
  path: download:imdb/aclImdb/train
  pattern: "*.txt"
  where: {folder: [pos, neg]}
concepts:
  positive: bundled:positive-adjectives.txt
  negative: bundled:negative-adjectives.txt
  neutral: bundled:neutral-adjectives.txt
classes:
  positive review: {index: 1, path: "download:imdb/aclImdb/test/pos", pattern: "*.txt", limit: 200}
downloads:
  imdb:
    url: http://ai.stanford.edu/~amaas/data/sentiment/aclImdb_v1.tar.gz
    sha256: c40f74a18d3b61f90feba1e17730e0d38e8b97c05fde7008942e91923d1658fe
