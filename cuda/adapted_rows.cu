// As adapted_decode.cu, for steps of several rows.
#define ADAPTERS
#include "rows.cu"
