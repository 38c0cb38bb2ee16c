package firstboot_test

import (
	"errors"
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/config/configtest"
	"github.com/berth/berth/appliance/config/seedfs"
	"github.com/berth/berth/init/internal/firstboot"
)

func TestNoCloudDisks(t *testing.T) {
	want, err := config.Parse([]byte(userData("pier")))
	configtest.Must(t, err)
	windows := func(text string) string { return "\ufeff" + strings.ReplaceAll(text, "\n", "\r\n") }
	plain := files{"u": userData("pier"), "z": configtest.Gzip(userData("pier")), "n": network}
	for name, attach := range map[string]func(*machine){
		"cloud-localds":      func(m *machine) { m.attach("vdb", `cloud-localds -N n "$0" u`, plain) },
		"cloud-localds vfat": func(m *machine) { m.attach("vdb", `cloud-localds -f vfat -N n "$0" z`, plain) },
		"from Windows": func(m *machine) {
			m.fat("vdb", "CIDATA", files{"User-Data": windows(userData("pier")), "META-DATA": "", "network-config": windows(network)})
		},
		"from macOS": func(m *machine) {
			m.iso("vdb", "CiData", files{"user-data": userData("pier"), "._user-data": "\x00\x05", "network-config": network})
		},
	} {
		t.Run(name, func(t *testing.T) {
			m := newMachine(t)
			attach(m)
			data := m.want("the cidata disk /dev/vdb", "pier")
			if wantAddress(t, data.Network, "192.0.2.5/24"); !reflect.DeepEqual(data.Config, want) || len(m.online) > 0 {
				t.Errorf("got %+v after %d calls for the network, want %+v after none", data.Config, len(m.online), want)
			}
		})
	}
}

func configDrive() files {
	return files{
		"openstack/latest/meta_data.json": `{"uuid": "83679162", "hostname": "vm.novalocal", "public_keys": {"mine": "` + configtest.Key(2) + `\n"}}`,
		"openstack/latest/network_data.json": `{"links": [{"id": "tap", "type": "phy", "ethernet_mac_address": "fa:16:3e:00:00:01"}],
			"networks": [{"link": "tap", "type": "ipv4", "ip_address": "192.0.2.9", "netmask": "255.255.255.0"}]}`,
	}
}

func TestConfigDrive(t *testing.T) {
	m, content := newMachine(t), configDrive()
	m.iso("sr0", "config-2", content)
	data := m.want("the ConfigDrive /dev/sr0", "vm")
	if wantAddress(t, data.Network, "192.0.2.9/24"); !slices.Equal(data.Config.SSHAuthorizedKeys, []string{configtest.Key(2)}) {
		t.Errorf("got the keys %q", data.Config.SSHAuthorizedKeys)
	}
	content["openstack/latest/user_data"] = "## template: jinja\n" + userData("vm-{{ v1.instance_id }}")
	m.fat("sr0", "CONFIG-2", content)
	if keys := m.want("the ConfigDrive /dev/sr0", "vm-83679162").Config.SSHAuthorizedKeys; len(keys) != 2 {
		t.Errorf("got the keys %q, want both", keys)
	}
}

func TestPrecedenceOfDisks(t *testing.T) {
	m := newMachine(t)
	m.seedPartition("vda", nil)
	m.seedPartition("sda", files{"user-data": userData("stick")})
	m.fat("sdb", "PHOTOS", files{"user-data": userData("photos")})
	if _, err := m.find(); !errors.Is(err, firstboot.ErrNoSeed) {
		t.Errorf("got %v, want no seed", err)
	}
	m.seedPartition("vda", files{"user-data": userData("own")})
	m.want("the seed partition /dev/vda6", "own")
	m.iso("vdc", "config-2", configDrive())
	m.want("the ConfigDrive /dev/vdc", "vm", "the seed partition /dev/vda6 is ignored")
	m.iso("vdd", "cidata", files{"user-data": userData("disk"), "vendor-data": "#cloud-config\n"})
	m.want("the cidata disk /dev/vdd", "disk", "ConfigDrive /dev/vdc is ignored", "/dev/vda6 is ignored", "vendor-data: it is ignored")

	configtest.Must(t, os.Truncate(m.device("vdd"), 40<<10))
	m.wantError("the cidata disk /dev/vdd: the file system is damaged")
}

func TestBadSeedsNameTheirCause(t *testing.T) {
	good := userData("pier")
	for want, content := range map[string]files{
		"user-data is missing or empty":           {"user-data": "\n", "meta-data": "instance-id: a"},
		`the file is named "user-data.txt"`:       {"user-data.txt": good},
		`user-data: line 6: unknown key "limit"`:  {"user-data": good + "  limit: {}\n"},
		"user-data: it is larger than 16 MiB":     {"user-data": good + strings.Repeat("#", config.MaxSize)},
		"larger than 16 MiB unpacked":             {"user-data": configtest.Gzip(good + strings.Repeat("#", config.MaxSize))},
		"meta-data: line 1: expected settings":    {"user-data": good, "meta-data": "pier"},
		"network-config: line 4: addresses: \"99": {"user-data": good, "network-config": strings.Replace(network, "/24", "/99", 1)},
		"meta_data.json: it is not OpenStack's":   {"openstack/latest/meta_data.json": "{"},
	} {
		m := newMachine(t)
		m.fat("vdb", "CIDATA", content)
		m.wantError(want)
	}
	m := newMachine(t)
	m.attach("sr0", `genisoimage -quiet -o "$0" -V cidata .`, files{"user-data": good})
	m.wantError("make an ISO with Joliet or Rock Ridge")
}

// An install copies the seed's files to the new disk's own partition.
func TestCopyOfASeedMeansTheSame(t *testing.T) {
	m := newMachine(t)
	m.iso("sr0", "config-2", configDrive())
	want := m.want("the ConfigDrive /dev/sr0", "vm")
	seed, err := m.find()
	configtest.Must(t, err)
	m.detach("sr0")
	m.seedPartition("vda", files{"user-data": userData("old")})
	partition, err := os.OpenFile(m.device("vda6"), os.O_RDWR, 0)
	configtest.Must(t, err)
	defer partition.Close()
	configtest.Must(t, seedfs.Write(partition, 0, 64<<20, seed.Files()))
	if got := m.want("the seed partition /dev/vda6", "vm"); !reflect.DeepEqual(got.Config, want.Config) || !reflect.DeepEqual(got.Network, want.Network) {
		t.Errorf("got %+v, want %+v", got, want)
	}
}
