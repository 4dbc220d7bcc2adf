"""All of `indoubt init`: what a run did goes in, and a contract comes out."""
