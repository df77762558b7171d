"""What any work on a GPU needs: the cards, copies to them, their memory, CUDA graphs, and fatal errors."""
