# The paper's text experiment, on a BERT encoder: which adjectives make a film review positive?
# It downloads 84 MB; docs/paper.md credits the data. If you have already unpacked the archive, give
# the directory that contains aclImdb in place of its url and sha256.
name: imdb
model:
  source: huggingface
  name: distilbert/distilbert-base-uncased-finetuned-sst-2-english
  max_length: 256
layers: [distilbert.transformer.layer.2, distilbert.transformer.layer.4]
random:
  path: download:imdb/aclImdb/train
  pattern: "*.txt"
  where: {folder: [pos, neg]}
  limit: 2000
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
