name: code
