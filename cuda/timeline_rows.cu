// As timeline.cu, for steps of several rows.
#define TIMELINE
#include "rows.cu"
