name: supervised
