"""Indices that divide by a size, square a row, or are unsigned. `textbook.py` explains the `# fault:` comments."""

import oxide as ox
from oxide import MutSlice, MutSlice2D, Slice, Slice2D, block, grid, i32, thread, u32, u64


@ox.kernel(block=(4, 4))
def tiles_in_groups(a: Slice2D[i32], out: MutSlice2D[i32]) -> None:
    m, n = out.shape
    pid, down, across = block.idx.x, (m + 3) // 4, (n + 3) // 4
    if pid < down * across:
        first = pid // (2 * across) * 2
        size = min(down - first, 2)
        row = (first + pid % size) * 4 + thread.idx.y
        col = pid % (2 * across) // size * 4 + thread.idx.x  # fault: col = pid % (2 * across) // 2 * 4 + thread.idx.x
        if row < m and col < n:
            out[row, col] += a[row, col]


@ox.kernel(block=(4, 4), grid=lambda m, n: (m + 3) // 4 * ((n + 3) // 4), requires=lambda m, n, g: min(m, n, g) > 0)
def groups_of_any_size(a: Slice[i32], out: MutSlice[i32], m: int, n: int, g: int) -> None:
    down, across = (m + 3) // 4, (n + 3) // 4
    group, within = block.idx.x // (g * across), block.idx.x % (g * across)
    size = min(down - group * g, g)
    row = (group * g + within % size) * 4 + thread.idx.y
    col = within // size * 4 + thread.idx.x  # fault: col = within // g * 4 + thread.idx.x
    if row < m and col < n:
        out[row * n + col] += a[row * n + col]


@ox.kernel(block=8, requires=lambda g: g > 0)
def persistent_groups(a: Slice2D[i32], out: MutSlice2D[i32], g: int) -> None:
    m, n = out.shape
    down, across = (m + 3) // 4, (n + 3) // 4
    for pid in range(block.idx.x, down * across, grid.dim.x):  # fault: for pid in range(block.idx.x, down * across):
        first = pid // (g * across) * g
        size = min(down - first, g)
        top, left = (first + pid % size) * 4, pid % (g * across) // size * 4
        for e in range(thread.idx.x, 16, 8):
            row, col = top + e // 4, left + e % 4
            if row < m and col < n:
                out[row, col] += a[row, col]


@ox.kernel(block=1)
def serpentine_groups(a: Slice2D[i32], out: MutSlice2D[i32]) -> None:
    down, across = out.shape
    if block.idx.x < down * across:
        group, within = divmod(block.idx.x, 4 * across)
        size = min(down - 4 * group, 4)
        row, col = 4 * group + within % size, within // size
        if group & 1:
            col = across - 1 - col  # fault: col = (across - 1 - col) // 2
        out[row, col] += a[row, col]


@ox.kernel(block=(4, 4), grid=lambda h, w: (w // 4, h // 4))
def diagonal_transpose(a: Slice[i32], out: MutSlice[i32], h: int, w: int) -> None:
    bid = block.idx.x + grid.dim.x * block.idx.y
    by = bid % grid.dim.y
    bx = (bid // grid.dim.y + by) % grid.dim.x  # fault: bx = bid // grid.dim.y * by % grid.dim.x
    row, col = by * 4 + thread.idx.x, bx * 4 + thread.idx.y
    out[col * h + row] = a[row * w + col]


@ox.kernel(requires=lambda c, h, w: c > 0 and h > 0 and w > 0)
def channels_last(x: Slice[i32], out: MutSlice[i32], c: int, h: int, w: int) -> None:
    for i in thread.grid_stride(x):
        col, row, channel, image = i % w, i // w % h, i // (w * h) % c, i // (w * h * c)
        pixel = (image * h + row) * w + col
        out[pixel * c + channel] = x[i]  # fault: out[pixel * (c - 1) + channel] = x[i]


@ox.kernel(block=32, requires=lambda a, b, c, d, e: a > 0 and b > 0 and c > 0 and d > 0 and e > 0)
def permute_five_axes(x: Slice[i32], out: MutSlice[i32], a: int, b: int, c: int, d: int, e: int) -> None:
    i = thread.index_1d().get()
    if i < a * b * c * d * e:
        rest, i4 = divmod(i, e)
        rest, i3 = divmod(rest, d)
        rest, i2 = divmod(rest, c)
        i0, i1 = divmod(rest, b)
        upper = (i3 * b + i1) * e + i4  # fault: upper = (i3 + i1) * e + i4
        out[(upper * a + i0) * c + i2] = x[i]


@ox.kernel(block=32, requires=lambda a, b, c: a > 0 and b > 0 and c > 0)
def reverse_axes(x: Slice[i32], out: MutSlice[i32], a: int, b: int, c: int) -> None:
    i = thread.index_1d().get()
    if i < a * b * c:
        plane = i // (b * c)
        row = (i - plane * b * c) // c
        col = i - plane * b * c - row * c
        out[(col * b + row) * a + plane] = x[i]  # fault: out[(col * a + row) * a + plane] = x[i]


@ox.kernel(requires=lambda h, w, pitch, plane: h > 0 and 0 < w <= pitch and plane >= pitch * h)
def into_a_pitched_volume(x: Slice[i32], out: MutSlice[i32], h: int, w: int, pitch: int, plane: int) -> None:
    for i in thread.grid_stride(x):
        start = i // (h * w) * plane  # fault: start = i // (h * w) * pitch
        out[start + i // w % h * pitch + i % w] = x[i]


@ox.kernel(requires=lambda k, oh, ow: k > 0 and oh > 0 and ow > 0)
def im2col(x: Slice[i32], out: MutSlice[i32], n: int, k: int, oh: int, ow: int) -> None:
    for index in range(thread.index_1d(), n, block.dim.x * grid.dim.x):
        channel, row, col = index // ow // oh, index // ow % oh, index % ow
        at = (channel * k * k * oh + row) * ow + col  # fault: at = (channel * k * oh + row) * ow + col
        for i in range(k):
            for j in range(k):
                out[at] = x[(channel * (oh + k - 1) + row + i) * (ow + k - 1) + col + j]
                at += oh * ow


@ox.kernel(block=32, requires=lambda h, w, r: h > 0 and w > 0 and r > 0)
def pixel_shuffle(x: Slice[i32], out: MutSlice[i32], h: int, w: int, r: int) -> None:
    for i in thread.grid_stride(x):
        col, row, deep = i % w, i // w % h, i // (w * h)
        channel, dy, dx = deep // (r * r), deep % (r * r) // r, deep % r
        line = (channel * h + row) * r + dy
        out[line * w * r + col * r + dx] = x[i]  # fault: out[line * w * r + col + dx] = x[i]


@ox.kernel(block=32, requires=lambda n, t: t > 0 and n > 0 and n % t == 0)
def into_tiles(x: Slice[i32], out: MutSlice[i32], n: int, t: int) -> None:
    for i in thread.grid_stride(x):
        row, col = divmod(i, n)
        tile = row // t * (n // t) + col // t  # fault: tile = row // t + col // t
        out[(tile * t + row % t) * t + col % t] = x[i]


@ox.kernel(block=32, requires=lambda h, w: h > 0 and w > 0)
def fftshift(x: Slice[i32], out: MutSlice[i32], h: int, w: int) -> None:
    for i in thread.grid_stride(x):
        image, row, col = i // (h * w), i % (h * w) // w, i % w
        line = image * h + (row + h // 2) % h  # fault: line = image + (row + h // 2) % h
        out[line * w + (col + w // 2) % w] = x[i]


@ox.kernel
def condensed_distances(x: Slice[i32], out: MutSlice[i32]) -> None:
    i, j = thread.index_2d()
    n = len(x)
    if i < j < n:
        start = n * i - i * (i + 1) // 2  # fault: start = n * i - i * (i + 3) // 2
        out[start + j - i - 1] = abs(x[i] - x[j])


@ox.kernel(block=4)
def upper_triangle_by_rows(a: Slice2D[i32], out: MutSlice[i32]) -> None:
    n = a.shape[0]
    for i in range(block.idx.x, n, grid.dim.x):
        start = n * (n + 1) // 2 - (n - i) * (n - i + 1) // 2  # fault: start = n * n // 2 - (n - i) * (n - i - 1) // 2
        for j in range(i + thread.idx.x, n, 4):
            out[start + j - i] = a[i, j]


@ox.kernel(block=(4, 4))
def unsigned_upper_triangle(a: Slice[i32], out: MutSlice[i32], n: u32) -> None:
    i, j = u32(block.idx.y * 4 + thread.idx.y), u32(block.idx.x * 4 + thread.idx.x)
    if i < j < n:  # fault: if i <= j < n:
        out[i * (2 * n - i - 1) // 2 + (j - i - 1)] = a[i * n + j]


@ox.kernel(block=(4, 4))
def lower_triangles(a: Slice[i32], out: MutSlice[i32], n: int) -> None:
    matrix, i, j = block.idx.z, block.idx.y * 4 + thread.idx.y, block.idx.x * 4 + thread.idx.x
    if j <= i < n:
        start = matrix * (n * (n + 1) // 2)  # fault: start = matrix * (n * (n - 1) // 2)
        out[start + i * (i + 1) // 2 + j] = a[(matrix * n + i) * n + j]


@ox.kernel(block=32, requires=lambda size: 0 < size <= 32 and size & (size - 1) == 0)
def unsigned_segmented_scan(x: Slice[i32], out: MutSlice[i32], size: u32) -> None:
    s, t = ox.SharedArray(i32, 64), u32(thread.idx.x)
    at = 2 * t - (t & (size - 1))
    s[at] = 0
    at += size
    s[at] = x[thread.index_1d()]
    offset = u32(1)
    while offset < size:
        block.sync()
        total = s[at] + s[at - offset]
        block.sync()  # fault: pass
        s[at] = total
        offset <<= 1
    out[thread.index_1d()] = s[at]


@ox.kernel(block=16, requires=lambda stride: stride > 0 and stride & (stride - 1) == 0)
def unsigned_merge_step(keys: MutSlice[i32], stride: u32) -> None:
    i = u32(block.idx.x) * u32(block.dim.x) + u32(thread.idx.x)
    at = 2 * i - (i & (stride - 1))  # fault: at = 2 * i
    a, b = keys[at], keys[at + stride]
    keys[at], keys[at + stride] = min(a, b), max(a, b)


@ox.kernel(block=8, requires=lambda stride: stride > 0 and stride & (stride - 1) == 0)
def walsh_radix_four(x: MutSlice[i32], stride: u32) -> None:
    i = u32(thread.index_1d().get())
    low = i & (stride - 1)
    at = ((i - low) << 2) + low  # fault: at = ((i - low) << 1) + low
    a, b, c, d = x[at], x[at + stride], x[at + 2 * stride], x[at + 3 * stride]
    x[at], x[at + stride] = a + b + c + d, a - b + c - d
    x[at + 2 * stride], x[at + 3 * stride] = a + b - c - d, a - b - c + d


@ox.kernel(block=16, requires=lambda stage: stage < 30)
def butterfly_by_shifts(x: MutSlice[i32], stage: u32) -> None:
    i, half = u32(thread.index_1d().get()), u32(1) << stage
    at = (i >> stage << (stage + 1)) | (i & (half - 1))  # fault: at = (i >> stage << stage) | (i & (half - 1))
    x[at], x[at + half] = x[at] + x[at + half], x[at] - x[at + half]


@ox.kernel(block=16, requires=lambda half: half > 0 and half & (half - 1) == 0)
def butterfly_by_masks(x: MutSlice[i32], half: u32) -> None:
    i = u32(thread.index_1d().get())
    at = ((i & ~(half - 1)) << 1) | (i & (half - 1))  # fault: at = i
    x[at], x[at | half] = x[at] + x[at | half], x[at] - x[at | half]


@ox.kernel(block=32, requires=lambda n: n > 0)
def unsigned_rotation(x: Slice[i32], out: MutSlice[i32], n: u64, by: u64) -> None:
    i = u64(thread.index_1d().get())
    if i < n:
        out[(i + n - by % n) % n] = x[i]  # fault: out[(2 * i + n - by % n) % n] = x[i]


@ox.kernel(block=(4, 4))
def unsigned_flip(x: Slice[i32], out: MutSlice[i32], h: u32, w: u32) -> None:
    row, col = u32(block.idx.y * 4 + thread.idx.y), u32(block.idx.x * 4 + thread.idx.x)
    if row < h and col < w:
        out[(h - 1 - row) * w + col] = x[row * w + col]  # fault: out[(h - 1 - row) * h + col] = x[row * w + col]


@ox.kernel(block=(4, 4), requires=lambda margin: margin >= 0)
def clipped_tiles(out: MutSlice[i32], n: int, margin: int) -> None:
    lane = thread.idx.y
    for row in range(margin + block.idx.x * 4 + thread.idx.x, n - margin, 4 * grid.dim.x):
        for left in range(block.idx.y * 8, n, 8 * grid.dim.y):
            realigned = margin - left + (lane + left - margin) % 4  # fault: realigned = margin - left
            for col in range(max(lane, realigned), min(8, n - margin - left), 4):
                out[row * n + left + col] += 1


@ox.kernel(block=(8, 4), requires=lambda n, k: n == 21 and k >= 0)
def clipped_tiles_of_a_fixed_size(a: MutSlice[i32], n: int, k: int) -> None:
    lane = thread.idx.y
    for top in range(8 * block.idx.y, n, 8 * grid.dim.y):
        for left in range(8 * block.idx.x, n, 8 * grid.dim.x):
            if k < (row := top + thread.idx.x) < n:  # fault: if k <= (row := top + thread.idx.x) < n:
                for col in range(max(lane, lane + 4 * ((k - left - lane) // 4) + 4), min(8, n - left), 4):
                    a[row * n + left + col] -= a[row * n + k] * a[k * n + left + col]


@ox.kernel(block=16, grid=lambda n: n // 16, requires=lambda n: n % 16 == 0)
def into_planes(x: Slice[i32], out: MutSlice[i32], n: int) -> None:
    i = thread.index_1d().get()
    for channel in range(3):
        out[channel * n + i] = x[3 * i + channel]  # fault: out[channel * (n - 1) + i] = x[3 * i + channel]


@ox.kernel(block=(4, 2), grid=lambda h, w: (w // 8, h // 2), requires=lambda w, pitch: pitch >= w)
def two_steps_for_each_thread(x: Slice[i32], out: MutSlice[i32], h: i32, w: i32, pitch: i32) -> None:
    row, col = i32(block.idx.y * 2 + thread.idx.y), i32(block.idx.x * 8 + thread.idx.x)
    for step in range(2):  # fault: for step in range(3):
        out[row * pitch + col + 4 * step] = x.get(row * w + col + 4 * step, 0)


@ox.kernel(block=8, grid=lambda h, w: h * w // 8, requires=lambda h, w: h > 0 and w > 0)
def unguarded_transpose(x: Slice[i32], out: MutSlice[i32], h: u32, w: u32) -> None:
    i = u32(thread.index_1d().get())
    row = i // w
    out[(i - row * w) * h + row] = x[i]  # fault: out[(i - row * w) * (h - 1) + row] = x[i]
