// The decode kernels with clock readings, built apart so that they cost the plain ones nothing.
#define TIMELINE
#include "decode.cu"
