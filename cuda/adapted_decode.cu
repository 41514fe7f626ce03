// A step of one row that applies LoRA adapters. It is built apart, because that code would cost the plain one
// registers.
#define ADAPTERS
#include "decode.cu"
