"""Which rank holds what."""

from ._group import Group, ProcessGroup


def require_int(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise ValueError(f"{name}: must be an integer of at least {least}; got {value!r}")


def rank_and_size(group: ProcessGroup, rank: int | None, world_size: int | None) -> tuple[int, int]:
    """Those given, or else this process's in `group`."""
    if rank is None and world_size is None:
        found = Group(group)
        return found.rank, found.size
    if rank is None or world_size is None:
        raise ValueError(
            f"rank: must be given together with world_size; got {rank} and {world_size}"
        )
    if group is not None:
        raise ValueError(f"group: must be None where rank and world_size are given; got {group!r}")
    require_int("world_size", world_size, 1)
    require_int("rank", rank, 0)
    if rank >= world_size:
        raise ValueError(f"rank: must be less than world_size, {world_size}; got {rank}")
    return rank, world_size


def share(count: int, rank: int, world_size: int) -> range:
    """A rank's range of `count` things. Where they do not divide, the first ranks get one more."""
    each, spare = divmod(count, world_size)
    first = rank * each + min(rank, spare)
    return range(first, first + each + (rank < spare))


def local_experts(
    num_experts: int,
    *,
    group: ProcessGroup = None,
    rank: int | None = None,
    world_size: int | None = None,
) -> range:
    """The experts that a rank holds in `expert_parallel`, which may be none.

    Ranks hold consecutive ranges, and the first `num_experts % world_size` hold one more. The rank
    is this process's in `group`, unless `rank` and `world_size` are given.
    """
    require_int("num_experts", num_experts, 0)
    return share(num_experts, *rank_and_size(group, rank, world_size))
