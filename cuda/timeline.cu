// The decode kernels with clock readings, built apart so that they cost the plain ones nothing.
#define TIMELINE
#define ADAPTERS
#include "decode.cu"
