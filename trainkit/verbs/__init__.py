"""One module or package for each verb. No verb imports another."""
