#include <cstring>
#include <raggedmm/raggedmm.hpp>

// The installed header and library are of one version.
int main() { return std::strcmp(raggedmm_version(), RAGGEDMM_VERSION); }
