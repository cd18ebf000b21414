#include "kernels/sm90/nvfp4_tiles/kernel.cuh"

namespace gmg::sm90 {

// Tokens, consumer warpgroups, weight stages, token stages, batch, splits of K.
static const Register<TileKernel> registered{
    tile_kernel<16, 1, 4, 4, 8>(),    tile_kernel<16, 2, 3, 4, 8>(),
    tile_kernel<16, 4, 2, 4, 4>(),    tile_kernel<16, 1, 4, 4, 8, 2>(),
    tile_kernel<16, 1, 4, 4, 8, 4>(), tile_kernel<16, 1, 4, 4, 8, 8>(),
};

}  // namespace gmg::sm90
