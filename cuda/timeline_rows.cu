// As timeline.cu, for steps of several rows.
#define TIMELINE
#define ADAPTERS
#include "rows.cu"
