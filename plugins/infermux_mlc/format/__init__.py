"""What is stored in an MLC folder, and what the compiler is handed."""
