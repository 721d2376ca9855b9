name: proximal
