def ibnetdiscover(leaves):
    """Its output for leaf switches under one spine. `leaves` lists each leaf's host descriptions."""
    lines, number = [], 0
    for leaf, hosts in enumerate(leaves):
        lines += [
            f'Switch\t36 "S-{leaf:016x}"\t# "leaf{leaf}" enhanced port 0',
            '[36]\t"S-ffffffffffffffff"[1]\t# "spine"',
        ]
        for description in hosts:
            number += 1
            lines += [
                f"sysimgguid=0x{number:x}",
                f'Ca\t1 "H-{number:016x}"\t# "{description}"',
                f'[1]({number:x}) \t"S-{leaf:016x}"[{number}]\t# lid {number} lmc 0 "leaf{leaf}"',
            ]
    return "\n".join(lines) + "\n"
