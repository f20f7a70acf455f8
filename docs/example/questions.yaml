team:
  type: choice
  instructions: Which team should handle this?
  criteria: [billing, shipping, technical]
urgent:
  type: noul
  instructions: Is it urgent?
