package image

import (
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/config/configtest"
)

const network = "version: 2\nethernets:\n  eth0:\n    addresses: [192.0.2.5/24]\n"

func TestSeedChangesOnlyTheSeedPartition(t *testing.T) {
	image := makeImage(t, "berth-seed")
	before := configtest.Load(t, image)
	mustSucceed(t, "", "seed", configtest.Save(t, "u", userData), "--image", image,
		"--network-config", configtest.Save(t, "n", network), "--meta-data", configtest.Save(t, "m", "instance-id: a\n"))
	for name, want := range map[string]string{"user-data": userData, "network-config": network, "meta-data": "instance-id: a\n"} {
		if got := seedFile(t, image, name); got != want {
			t.Errorf("%s: got %q, want %q", name, got, want)
		}
	}
	after := configtest.Load(t, image)
	configtest.Run(t, "fsck.vfat", "-n", configtest.Save(t, "seed", after[seedStart:][:seedSize]))
	copy(after[seedStart:][:seedSize], before[seedStart:])
	if !bytes.Equal(before, after) {
		t.Error("bytes outside the seed partition changed")
	}
}

func TestSeedingAgainLeavesNothingOfTheOldSeed(t *testing.T) {
	image := makeImage(t, "berth-seed")
	first := userData + strings.Repeat("# an old secret\n", 200_000)
	mustSucceed(t, "", "seed", configtest.Save(t, "u", first), "--image", image, "--network-config", configtest.Save(t, "n", network))
	mustSucceed(t, "", "seed", configtest.Save(t, "u", userData), "--image", attach(t, image))
	if data := configtest.Load(t, image); bytes.Contains(data, []byte("old secret")) || bytes.Contains(data, []byte("192.0.2.5")) {
		t.Error("the first seed can still be read")
	}
	if got := seedFile(t, image, "user-data"); got != userData {
		t.Errorf("got %q, want %q", got, userData)
	}
}

func TestSeedDisk(t *testing.T) {
	disk := filepath.Join(t.TempDir(), "seed.img")
	largest := userData + "#" + strings.Repeat("x", config.MaxSize-len(userData)-1)
	for _, text := range []string{largest, userData} {
		mustSucceed(t, "", "seed", configtest.Save(t, "u", text), "--output", disk)
		configtest.Run(t, "fsck.vfat", "-n", disk)
		if got := configtest.Run(t, "blkid", "--probe", "-s", "LABEL", "-o", "value", disk); got != "CIDATA\n" {
			t.Errorf("label: got %q, want CIDATA", got)
		}
		if got := configtest.Run(t, "mtype", "-i", disk, "::user-data"); got != text {
			t.Errorf("user-data: got %d bytes, want the %d that were given", len(got), len(text))
		}
	}
	if info, err := os.Stat(disk); err != nil || info.Mode().Perm() != 0o600 {
		t.Errorf("got %v, %v; want a file that only its owner reads", info, err)
	}
}

func TestSeedWarns(t *testing.T) {
	text := "#cloud-config\npackages: [vim]\n"
	log := mustSucceed(t, "", "seed", configtest.Save(t, "u", text), "--output", filepath.Join(t.TempDir(), "seed.img"))
	for _, want := range []string{"line 2: packages is ignored", "no key under ssh_authorized_keys"} {
		if !strings.Contains(log, want) {
			t.Errorf("got %q, want a warning with %q", log, want)
		}
	}
}

func TestSeedRefuses(t *testing.T) {
	image, good := makeImage(t, "berth-seed"), configtest.Save(t, "u", userData)
	for want, text := range map[string]string{
		`line 3: unknown key "clusterz"; the nearest known key is "clusters"`: "#cloud-config\nberth:\n  clusterz: []\n",
		"it is empty":                         "\n",
		"will not have this computer's files": "#include\nfile://" + good + "\n",
		"larger than 16 MiB":                  strings.Repeat("#", config.MaxSize+1),
	} {
		mustRefuse(t, image, want, "seed", configtest.Save(t, "u", text), "--image", image)
	}
	mustRefuse(t, image, "version: 2", "seed", good, "--image", image, "--network-config", configtest.Save(t, "n", "version: 3\n"))
	mustRefuse(t, image, "not valid YAML", "seed", good, "--image", image, "--meta-data", configtest.Save(t, "m", "a: ["))
	mustRefuse(t, image, "either --image", "seed", good)
	mustRefuse(t, image, "seed USER-DATA", "seed", "--image", image)
	mustRefuse(t, image, "no disk or file", "seed", good, "--image", image+".missing")
	mustRefuse(t, image, "is not a seed disk", "seed", good, "--output", image)
	mustRefuse(t, good, "is not a seed disk", "seed", good, "--output", good)
	mustRefuse(t, good, "no partition table", "seed", good, "--image", good)
	other, short := makeImage(t, "home"), configtest.Save(t, "short", configtest.Load(t, image)[:8<<20])
	mustRefuse(t, other, "no partition named berth-seed", "seed", good, "--image", other)
	mustRefuse(t, short, "cut short", "seed", good, "--image", short)
}

func TestSeedTakesAnIncludeThatOnlyTheMachineCanReach(t *testing.T) {
	if !configtest.Isolated(t) {
		return
	}
	const text = "#include\nhttp://127.0.0.1:8000/user-data\n"
	disk := filepath.Join(t.TempDir(), "seed.img")
	if log := mustSucceed(t, "", "seed", configtest.Save(t, "u", text), "--output", disk); !strings.Contains(log, "an #include is not checked") {
		t.Errorf("got %q, want a warning", log)
	}
	if got := configtest.Run(t, "mtype", "-i", disk, "::user-data"); got != text {
		t.Errorf("got %q, want %q", got, text)
	}
}

func TestSignedSeed(t *testing.T) {
	dir := t.TempDir()
	key, disk, file := filepath.Join(dir, "key"), filepath.Join(dir, "seed.img"), configtest.Save(t, "u", userData)
	configtest.Run(t, "ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key)
	mustSucceed(t, "", "seed", file, "--network-config", configtest.Save(t, "n", network), "--output", disk, "--sign", key)
	checked := configtest.Run(t, "sh", "-ec", `cd "$0"; mcopy -i seed.img '::*' .; echo "operator $(cat key.pub)" >signers
		ssh-keygen -q -Y verify -f signers -I operator -n berth-seed -s SHA256SUMS.sig <SHA256SUMS; sha256sum --check SHA256SUMS`, dir)
	if want := "meta-data: OK\nnetwork-config: OK\nuser-data: OK\n"; checked != want {
		t.Errorf("got %q, want %q", checked, want)
	}
	mustRefuse(t, disk, "needs an SSH key", "seed", file, "--output", disk, "--sign", file)
}
