"""`raggedmm bench`: times raggedmm beside its peers. docs/performance.md describes the method."""
