// Functions of the driver that Triton's helper module links to and that mean nothing on the simulator.
#include "../products.h"

extern "C" {
IGNORED(cuCtxGetLimit)
IGNORED(cuCtxSetLimit)
IGNORED(cuFuncSetCacheConfig)
IGNORED(cuOccupancyMaxActiveClusters)
IGNORED(cuTensorMapEncodeTiled)
}
