import pytest

from sb.node import listings


def test_lscpu_joins_wrapped_values_and_drops_headings():
    text = "Vendor ID:        AMD\nCaches (sum of all):\n  L2:   1 MiB\nFlags:            fpu av\n                  x2 sse\n"
    assert listings.lscpu(text) == {"Vendor ID": "AMD", "L2": "1 MiB", "Flags": "fpu avx2 sse"}


def test_dmidecode_gives_only_the_records_asked_for():
    text = (
        "# dmidecode 3.3\n\nHandle 0x0001, DMI type 17, 92 bytes\nMemory Device\n\tSize: 32 GB\n\n"
        "Handle 0x0002, DMI type 20, 35 bytes\nMemory Device Mapped Address\n\tRange Size: 32 GB\n"
    )
    assert listings.dmidecode(text, "Memory Device") == [{"Size": "32 GB"}]


def test_docker_versions_are_the_clients_and_the_engines():
    client = "Client: Docker Engine - Community\n Version:  24.0.7\n API version: 1.43\n"
    server = "\nServer: Docker Engine\n Engine:\n  Version:  24.0.5\n containerd:\n  Version:  1.6.22\n"
    assert listings.docker_versions(client + server) == ("24.0.7", "24.0.5")
    assert listings.docker_versions(client) == ("24.0.7", None)


def test_nvme_usage():
    text = (
        "Node  SN  Model  Namespace Usage  Format  FW Rev\n"
        "/dev/nvme0n1  S4Y 1  Direct Disk  1   140.85  GB / 960.20  GB  512   B +  0 B   NVMDV001\n"
        "nvme1n1  /dev/ng1n1  S5  PM1733  0x1    0.00   B /   3.84  TB    4 KiB +  0 B   EPK9\n"
    )
    assert listings.nvme_usage(text) == {"nvme0n1": "140.85GB", "nvme1n1": "0.00B"}


def test_verbose_devinfo_nests_as_superbench_does():
    text = (
        "hca_id:\tmlx5_0\n\tdevice_cap_flags:\t\t0xed\n\t\t\t\t\tXRC\n\t\t\t\t\tUnknown flags: 0xC8\n"
        "\trc_odp_caps:\n\t\t\t\t\tSUPPORT_SEND\n\t\t\t\t\tSUPPORT_RECV\n\ttag matching not supported\n\n"
        "\tnum_comp_vectors:\t\t63\n\t\tport:\t1\n\t\t\tGID[  0]:\t\tfe80::1, RoCE v2\n"
    )
    assert listings.ib_devices(text) == {
        "hca_id:\tmlx5_0": {
            "device_cap_flags:\t\t0xed,XRC": {"Unknown flags": "0xC8"},
            "rc_odp_caps": "SUPPORT_SEND,SUPPORT_RECV",
            "num_comp_vectors:\t\t63": {"port:\t1": {"GID[  0]": "fe80::1, RoCE v2"}},
        }
    }


def test_nvidia_smi_lists_only_repeated_tags():
    text = '<log><n>2</n><gpu id="a"><processes>\n</processes></gpu><gpu id="b">lost</gpu></log>'
    gpus = [{"@id": "a", "processes": None}, {"@id": "b", "#text": "lost"}]
    assert listings.nvidia_smi(text) == {"n": "2", "gpu": gpus}


def test_rocm_smi_ignores_warnings():
    assert listings.rocm_smi('WARNING: low power\n{"card0": {"a": "1"}}\nbye') == {"card0": {"a": "1"}}


@pytest.mark.parametrize("parse", [listings.nvidia_smi, listings.rocm_smi])
@pytest.mark.parametrize("text", ["", "No devices were found", "<log><gpu>", "<log/>", '{"card0": {'])
def test_broken_output_is_refused(parse, text):
    with pytest.raises(ValueError, match=r"line 1|empty"):
        parse(text)


@pytest.mark.parametrize(
    ("name", "labels", "architecture", "model", "wrapped_flag"),
    [
        ("intel", 37, "x86_64", "Intel(R) Xeon(R) Platinum 8370C CPU @ 2.80GHz", "clflushopt"),
        ("ampere-arm", 31, "aarch64", "Neoverse-N1", "dcpop"),
    ],
)
def test_real_lscpu(corpus, name, labels, architecture, model, wrapped_flag):
    cpu = listings.lscpu((corpus / f"lscpu/{name}.log").read_text())
    assert (len(cpu), cpu["Architecture"], cpu["Model name"]) == (labels, architecture, model)
    assert wrapped_flag in cpu["Flags"].split()


def test_real_dmidecode_of_a_system(corpus):
    [system] = listings.dmidecode((corpus / "dmidecode/system.log").read_text(), "System Information")
    assert (system["Manufacturer"], system["Product Name"]) == ("Dell Inc.", "PowerEdge XE9680")


@pytest.mark.parametrize(
    ("name", "adapters", "down"),
    [
        ("h100-all-active", 12, {}),
        ("h100-down-polling", 12, {"CA 'mlx5_11'": "Polling", "CA 'mlx5_5'": "Disabled"}),
        ("ibpanic", 8, {}),
    ],
)
def test_real_ibstat(corpus, name, adapters, down):
    found = listings.ib_devices((corpus / f"infiniband/ibstat-{name}.log").read_text())
    ports = {adapter: fields["Port 1:"] for adapter, fields in found.items()}
    assert [len(port) for port in ports.values()] == [9] * adapters
    assert {name: port["Physical state"] for name, port in ports.items() if port["State"] != "Active"} == down


@pytest.mark.parametrize(
    ("name", "adapter", "guid", "state"),
    [
        ("port-down", "mlx5_12", "a088:c203:0030:9a0d", "PORT_DOWN (1)"),
        ("roce-active", "mlx5_2", "a088:c203:007e:1dba", "PORT_ACTIVE (4)"),
    ],
)
def test_real_ibv_devinfo(corpus, name, adapter, guid, state):
    found = listings.ib_devices((corpus / f"infiniband/ibv-devinfo-{name}.log").read_text())
    fields = found[f"hca_id: {adapter}"]
    assert fields["node_guid"] == guid
    assert fields["phys_port_cnt:                  1"]["port:   1"]["state"] == state


@pytest.mark.parametrize(
    ("name", "driver", "address", "memory"),
    [
        ("tesla-t4", "515.105.01", "00000000:00:1E.0", "15360 MiB"),
        ("a100-sxm4-v12", "535.54.03", "00000000:01:00.0", "81920 MiB"),
        ("rtx-4000-sff-ada-v13", "595.84", "00000000:06:00.0", "20475 MiB"),
    ],
)
def test_real_nvidia_smi(corpus, name, driver, address, memory):
    log = listings.nvidia_smi((corpus / f"nvidia-smi/q-x-{name}.xml").read_text())
    assert log["driver_version"] == driver
    assert (log["gpu"]["@id"], log["gpu"]["fb_memory_usage"]["total"]) == (address, memory)


@pytest.mark.parametrize(
    ("version", "cards", "bus", "driver"),
    [("5.7", 6, "0000:43:00.0", "6.2.4"), ("6.0", 4, "0000:E3:00.0", "6.3.6")],
)
def test_real_rocm_smi(corpus, version, cards, bus, driver):
    found = listings.rocm_smi((corpus / f"rocm-smi/mi100-rocm{version}.json").read_text())
    assert list(found) == [*(f"card{index}" for index in range(cards)), "system"]
    assert (found["card3"]["PCI Bus"], found["system"]["Driver version"]) == (bus, driver)
