"""Lennard-Jones molecular dynamics in a periodic box. Each step sorts the particles by cell, as whole structs."""

import itertools

import numpy as np
from numpy.typing import NDArray

import oxide as ox
from oxide import DeviceBuffer, DisjointSlice, MutSlice, Offsets, Slice, atomic, f32, i32, thread
from oxide.lang.vectors import f32x3

SIDE = 5
CUTOFF = 2.5
BOX = SIDE * CUTOFF
STEP = 0.002


@ox.struct
class Particle:
    position: f32x3
    velocity: f32x3
    tag: i32


@ox.device
def cell_along(coordinate: f32) -> int:
    return min(int(coordinate / CUTOFF), SIDE - 1)


@ox.device
def cell_of(position: f32x3) -> int:
    return (cell_along(position.z) * SIDE + cell_along(position.y)) * SIDE + cell_along(position.x)


@ox.kernel
def count_cells(particles: Slice[Particle], counts: MutSlice[i32]) -> None:
    for i in thread.grid_stride(particles):
        atomic.add(counts, cell_of(particles[i].position), 1)


@ox.kernel
def sort_by_cell(
    particles: Slice[Particle], starts: Offsets[i32], filled: MutSlice[i32], ordered: MutSlice[Particle]
) -> None:
    for i in thread.grid_stride(particles):
        particle = particles[i]
        cell = cell_of(particle.position)
        # Cells have disjoint segments, and within a cell each particle draws a different ticket.
        members = ordered[starts[cell] : starts[cell + 1]]
        members[atomic.add(filled, cell, 1)] = particle


@ox.kernel
def advance(ordered: Slice[Particle], starts: Offsets[i32], particles: DisjointSlice[Particle]) -> None:
    """One leapfrog step. Neighbouring threads are in the same cell, so they read the same particles."""
    for i in thread.grid_stride(particles):
        me, force = ordered[i], f32x3(0, 0, 0)
        x, y, z = cell_along(me.position.x), cell_along(me.position.y), cell_along(me.position.z)
        for k in range(z - 1, z + 2):
            for j in range(y - 1, y + 2):
                for h in range(x - 1, x + 2):
                    cell = (k % SIDE * SIDE + j % SIDE) * SIDE + h % SIDE
                    here = me.position - f32x3(h // SIDE, j // SIDE, k // SIDE) * BOX
                    for other in range(starts[cell], starts[cell + 1]):
                        apart = here - ordered[other].position
                        squared = apart.x * apart.x + apart.y * apart.y + apart.z * apart.z
                        if 0 < squared < CUTOFF**2:
                            inverse = 1 / squared
                            sixth = inverse * inverse * inverse
                            force += apart * (24 * sixth * (2 * sixth - 1) * inverse)
        velocity = me.velocity + force * STEP
        moved = me.position + velocity * STEP
        particles[i] = Particle(f32x3(moved.x % BOX, moved.y % BOX, moved.z % BOX), velocity, me.tag)


def simulate(particles: DeviceBuffer[Particle], steps: int) -> None:
    count = len(particles)
    with DeviceBuffer.empty(count, Particle) as ordered, DeviceBuffer.empty(SIDE**3, i32) as counts:
        for _ in range(steps):
            counts.fill(0)
            count_cells.forall(count)(particles, counts)
            with Offsets.from_counts(counts) as starts:
                counts.fill(0)
                sort_by_cell.forall(count)(particles, starts, counts, ordered)
                advance.forall(count)(ordered, starts, particles)


def all_pairs(positions: NDArray[np.float64], velocities: NDArray[np.float64], steps: int) -> NDArray[np.float64]:
    """The final velocities, with no cells."""
    for _ in range(steps):
        apart = (positions[:, None] - positions[None, :] + BOX / 2) % BOX - BOX / 2
        squared = (apart**2).sum(axis=2)
        squared[(squared == 0) | (squared >= CUTOFF**2)] = np.inf
        velocities = velocities + STEP * np.einsum("ij,ijk->ik", 48 / squared**7 - 24 / squared**4, apart)
        positions = (positions + STEP * velocities) % BOX
    return velocities


def main() -> None:
    rng, steps = np.random.default_rng(0), 5
    lattice = rng.permutation(np.array(list(itertools.product(range(9), repeat=3)))) * BOX / 9
    positions, velocities = (lattice + rng.uniform(-0.1, 0.1, lattice.shape)) % BOX, rng.normal(size=lattice.shape)
    start = np.array(
        [(tuple(p), tuple(v), n) for n, (p, v) in enumerate(zip(positions, velocities, strict=True))], Particle
    )
    with DeviceBuffer.from_host(start) as particles:
        simulate(particles, steps)
        end = np.sort(particles.to_host(), order="tag")
    np.testing.assert_array_equal(end["tag"], start["tag"])
    np.testing.assert_allclose(end["velocity"].tolist(), all_pairs(positions, velocities, steps), atol=2e-4)
    print(f"cell_list: {steps} steps of {len(end):,} particles match NumPy's sums over all pairs")


if __name__ == "__main__":
    main()
