base: janus-pro-1b
options: {model: deepseek-community/Janus-Pro-7B}
max_rows: 32
