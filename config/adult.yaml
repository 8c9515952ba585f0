# The default study: the paper's experiment on UCI Adult. Which concepts does a small network use
# when it predicts an income above $50,000?
name: adult
model: {source: train, name: mlp, target: income}
layers: [layer1, layer2]
random: bundled:adult.csv.gz
concepts:
  male: {where: {sex: Male}}
  female: {where: {sex: Female}}
  graduate degree: {where: {education: [Masters, Prof-school, Doctorate], education-num: {min: 14}}}
  married: {where: {marital-status: Married-civ-spouse}}
  under 25: {where: {age: {max: 24}}}
classes:
  high income: {label: ">50K"}
