#include "kernels/sm90/nvfp4_tiles/kernel.cuh"

namespace gmg::sm90 {

// Tokens, consumer warpgroups, weight stages, token stages, batch, splits of K.
static const Register<TileKernel> registered{
    tile_kernel<64, 1, 3, 3, 4>(),    tile_kernel<64, 2, 2, 4, 4>(),
    tile_kernel<64, 4, 2, 2, 2>(),    tile_kernel<64, 1, 3, 3, 4, 2>(),
    tile_kernel<64, 1, 3, 3, 4, 4>(), tile_kernel<64, 1, 3, 3, 4, 8>(),
};

}  // namespace gmg::sm90
