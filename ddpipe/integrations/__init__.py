"""Other libraries' trainers, fed by a recipe's plan. Each module needs its library, which ddpipe does not install."""
