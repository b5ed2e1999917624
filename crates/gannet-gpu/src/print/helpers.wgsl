// What WGSL lacks. Blank lines divide the functions, and a shader gets those that it names.

fn mul_high(a: u32, b: u32) -> u32 {
    let cross = (a >> 16u) * (b & 0xffffu) + (((a & 0xffffu) * (b & 0xffffu)) >> 16u);
    let middle = (a & 0xffffu) * (b >> 16u) + (cross & 0xffffu);
    return (a >> 16u) * (b >> 16u) + (cross >> 16u) + (middle >> 16u);
}

fn is_number_f32(x: f32) -> bool {
    return (bitcast<u32>(x) & 0x7fffffffu) <= 0x7f800000u;
}

fn is_number_f64(x: f64) -> bool {
    return (bitcast<u64>(x) & 0x7ffffffffffffffflu) <= 0x7ff0000000000000lu;
}

fn long_add(a: vec2u, b: vec2u) -> vec2u {
    return vec2u(a.x + b.x, a.y + b.y + u32(a.x + b.x < a.x));
}

fn long_sub(a: vec2u, b: vec2u) -> vec2u {
    return vec2u(a.x - b.x, a.y - b.y - u32(a.x < b.x));
}

fn long_mul(a: vec2u, b: vec2u) -> vec2u {
    return vec2u(a.x * b.x, mul_high(a.x, b.x) + a.x * b.y + a.y * b.x);
}

fn long_less(a: vec2u, b: vec2u) -> bool {
    return select(bitcast<i32>(a.y) < bitcast<i32>(b.y), (a.x < b.x), a.y == b.y);
}

fn long_negated_if(a: vec2u, negate: bool) -> vec2u {
    return select(a, long_sub(vec2u(), a), negate);
}

fn long_div(a: vec2u, b: vec2u) -> vec2u {
    var bits = long_negated_if(a, a.y >= 0x80000000u);
    let divisor = long_negated_if(b, b.y >= 0x80000000u);
    if (bits.y | divisor.y) == 0u {
        bits.x /= divisor.x;
    } else {
        // The dividend's bits move into the remainder as the quotient's come in behind them.
        var rest = vec2u();
        for (var turn = 0u; turn < 64u; turn++) {
            rest = vec2u((rest.x << 1u) | (bits.y >> 31u), (rest.y << 1u) | (rest.x >> 31u));
            let fits = select((rest.y > divisor.y), (rest.x >= divisor.x), rest.y == divisor.y);
            bits = vec2u((bits.x << 1u) | u32(fits), (bits.y << 1u) | (bits.x >> 31u));
            rest = select(rest, long_sub(rest, divisor), fits);
        }
    }
    return long_negated_if(bits, (a.y ^ b.y) >= 0x80000000u);
}

fn long_to_f32(a: vec2u) -> f32 {
    let size = long_negated_if(a, a.y >= 0x80000000u);
    var value = f32(size.x);
    if size.y != 0u {
        // The top 32 bits, with the lowest set if any below is, round as the whole does.
        let zeros = countLeadingZeros(size.y);
        let top = (size.y << zeros) | ((size.x >> 1u) >> (31u - zeros)) | u32((size.x << zeros) != 0u);
        value = f32(top) * bitcast<f32>((159u - zeros) << 23u);
    }
    return bitcast<f32>(bitcast<u32>(value) | (a.y & 0x80000000u));
}

fn long_from_f32(x: f32) -> vec2u {
    let bits = bitcast<u32>(x);
    let significand = (bits & 0x7fffffu) | 0x800000u;
    let shift = ((bits >> 23u) & 255u) - 150u;
    var size = vec2u(u32(min(abs(x), 16777216.0)), 0u);
    if shift < 32u {
        size = vec2u(significand << shift, (significand >> 1u) >> (31u - shift));
    } else if shift < 64u {
        size = vec2u(0u, significand << (shift - 32u));
    }
    return long_negated_if(size, bits >= 0x80000000u);
}
