"""The contract that every backend keeps, one test a clause. `infermux conformance NAME` runs it."""
