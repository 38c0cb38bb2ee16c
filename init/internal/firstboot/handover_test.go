package firstboot_test

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/config/configtest"
	"github.com/berth/berth/init/internal/firstboot"
)

const nightly = "backups: [{name: nightly, every: 24h, directory: /var/backups}]\n"

// A data partition has PID 1's directory and the daemon's configuration file.
type dataPartition struct {
	*machine
	dir, file string
}

func newDataPartition(t *testing.T) dataPartition {
	dir := t.TempDir()
	return dataPartition{newMachine(t), dir, filepath.Join(dir, "state/config.json")}
}

func (d dataPartition) settle(seed string) *firstboot.Data {
	d.t.Helper()
	d.iso("sr0", "cidata", files{"user-data": seed})
	data, err := d.read(d.t.Context())
	outcome := firstboot.Settle(d.dir, data, err)
	if outcome.Problem != "" {
		d.t.Fatal(outcome.Problem)
	}
	return &outcome.Data
}

func (d dataPartition) start(seed string) {
	d.t.Helper()
	configtest.Must(d.t, firstboot.HandOver(d.dir, d.file, d.settle(seed)))
}

// apply stores a configuration as the daemon does.
func (d dataPartition) apply(text string) {
	d.t.Helper()
	doc, err := config.Reader{}.ReadDocument([]byte(text))
	configtest.Must(d.t, err)
	doc.Config.Market = doc.Config.Market.Redacted()
	stored, err := json.Marshal(doc)
	configtest.Must(d.t, err)
	configtest.SaveIn(d.t, d.dir, "state/config.json", stored)
}

// wantSettings checks all that the daemon's file has, so a default that was stored fails it too.
func (d dataPartition) wantSettings(want string) {
	d.t.Helper()
	var texts [2][]byte
	for i, text := range [][]byte{configtest.Load(d.t, d.file), []byte(want)} {
		doc, err := config.Reader{}.ReadDocument(text)
		configtest.Must(d.t, err)
		texts[i], err = json.Marshal(doc)
		configtest.Must(d.t, err)
	}
	if string(texts[0]) != string(texts[1]) {
		d.t.Errorf("the daemon has\n%s, want\n%s", texts[0], texts[1])
	}
}

func TestSeedChangesOnlyWhatChangedInIt(t *testing.T) {
	key := "ssh_authorized_keys: [" + configtest.Key(2) + "]\n"
	requester := func(password string) string {
		return "market: {requester: {handle: a.test, password: " + password + "}}\n"
	}
	const port, files, acme = "sharedPort: {url: 'https://a.test', ", "certFile: /c, keyFile: /k}\n", "acmeDirectory: 'https://acme.test'}\n"
	for name, c := range map[string]struct{ seed, applied, next, want string }{
		"nothing":             {"spares: 3", nightly, "spares: 3 # a comment", nightly},
		"a new key":           {"spares: 3", nightly, key + "spares: 3", key + nightly},
		"a new cluster":       {"spares: 3", nightly + "spares: 1", "spares: 3\nclusters: [{name: a}]", nightly + "spares: 1\nclusters: [{name: a}]"},
		"within a section":    {"limits: {cpus: 3}", "limits: {cpus: 3, memory: 1Gi}", "limits: {cpus: 4}", "limits: {cpus: 4, memory: 1Gi}"},
		"to the default":      {"spares: 3", "spares: 5", "spares: 1", "spares: 1"},
		"a removal":           {key + nightly, key + nightly + "spares: 0", "{}", "spares: 0"},
		"an applied removal":  {"backups: [{name: a, every: 1h, directory: /a}]", nightly, "{}", nightly},
		"a password in vault": {requester("a"), requester("a") + nightly, "{}", nightly},
		"a new password":      {requester("a"), requester("a") + nightly, requester("b"), requester("b") + nightly},
		"an empty section":    {"{}", port + files + nightly, "sharedPort: {}", "sharedPort: {}\n" + nightly},
		"settings that clash": {"{}", port + files + nightly, port + acme, port + acme + nightly},
	} {
		t.Run(name, func(t *testing.T) {
			d := newDataPartition(t)
			d.start(c.seed)
			d.wantSettings(c.seed)
			d.apply(c.applied)
			d.start(c.next)
			d.wantSettings(c.want)
			d.apply(c.applied)
			d.start(c.next)
			d.wantSettings(strings.Replace(c.applied, "password: a", "password: "+config.InVault, 1))
		})
	}
}

func TestSeedThatDoesNotFitChangesNothing(t *testing.T) {
	const database = "postgres: {url: 'postgres://localhost/berth'}\n"
	d := newDataPartition(t)
	d.start(database)
	d.apply(database + "group: {name: rack}")
	configtest.WantError(t, firstboot.HandOver(d.dir, d.file, d.settle("spares: 2")), "a group shares an external PostgreSQL")
	d.wantSettings(database + "group: {name: rack}")
	d.start("spares: 2\ngroup: {}")
	d.wantSettings("spares: 2\ngroup: {}")

	configtest.SaveIn(t, d.dir, "handed.json", `{"format": 2}`)
	configtest.WantError(t, firstboot.HandOver(d.dir, d.file, d.settle("spares: 3")), "boot the newer image")
	d.wantSettings("spares: 2\ngroup: {}")
}

// In testdata/first, NAME.json is what the first release made of NAME.yaml. Never change those files.
func firstSeed(t *testing.T, name string) string {
	return string(configtest.Load(t, "testdata/first/"+name+".yaml"))
}

func firstWhole(t *testing.T, name string) string {
	return strings.TrimSpace(string(configtest.Load(t, "testdata/first/"+name+".json")))
}

func firstSum(t *testing.T, name string) string {
	return fmt.Sprintf("%x\n", sha256.Sum256([]byte(firstWhole(t, name))))
}

// startFirst leaves the files that the first release does after a boot with a seed that is new to it.
func (d dataPartition) startFirst(name string) {
	configtest.SaveIn(d.t, d.dir, "last-good.json", `{"format": 1, "source": "a disk", "config": `+firstWhole(d.t, name)+`}`)
	configtest.SaveIn(d.t, d.dir, "handed.sha256", firstSum(d.t, name))
	configtest.SaveIn(d.t, d.dir, "state/config.json", firstWhole(d.t, name))
}

// wantRollbackToKeep checks that the first release would find its seed unchanged, and so leave the daemon's file alone.
func (d dataPartition) wantRollbackToKeep(name string) {
	d.t.Helper()
	if got := string(configtest.Load(d.t, filepath.Join(d.dir, "handed.sha256"))); got != firstSum(d.t, name) {
		d.t.Errorf("the first release would take the seed %s for a changed one", name)
	}
}

func TestUpdateFromTheFirstRelease(t *testing.T) {
	for _, name := range []string{"small", "every-key"} {
		d := newDataPartition(t)
		d.startFirst(name)
		d.start(firstSeed(t, name))
		d.wantSettings(firstSeed(t, name)) // nothing was applied, so this release's defaults count
		d.wantRollbackToKeep(name)
	}

	// The applied configuration is the seed's with a schedule, other limits and no clusters.
	d := newDataPartition(t)
	check := func(seed string, keys, spares int) {
		t.Helper()
		d.start(firstSeed(t, seed))
		cfg, err := config.Load(d.file)
		configtest.Must(t, err)
		if len(cfg.Backups) != 1 || cfg.Limits.CPUs != 5 || len(cfg.Clusters) != 0 || len(cfg.SSHAuthorizedKeys) != keys || cfg.Spares != spares {
			t.Errorf("with the seed %s the daemon has %+v", seed, cfg)
		}
		d.wantRollbackToKeep(seed)
	}
	d.startFirst("small")
	configtest.SaveIn(t, d.dir, "state/config.json", firstWhole(t, "applied"))
	check("small", 1, 3)
	if string(configtest.Load(t, d.file)) != firstWhole(t, "applied") {
		t.Error("an unchanged seed rewrote the daemon's file")
	}
	check("changed", 2, 1)

	// After a rollback the first release hands a seed over, which is changed again at the boot of the next update.
	d.startFirst("small")
	configtest.SaveIn(t, d.dir, "state/config.json", firstWhole(t, "applied"))
	d.settle(firstSeed(t, "changed")) // the power is cut before the hand-over
	check("changed", 2, 1)
}

func TestUnchangedSeedNeedsNoSignatureAfterAnUpdate(t *testing.T) {
	d := newDataPartition(t)
	d.startFirst("small")
	for range 2 {
		trusted, err := firstboot.LastGood(d.dir)
		configtest.Must(t, err)
		for text, refused := range map[string]bool{
			firstSeed(t, "small"): false, firstSeed(t, "changed"): true, strings.Replace(firstSeed(t, "small"), "spares: 3", "", 1): true,
		} {
			d.iso("sr0", "cidata", files{"user-data": text})
			seed, err := d.find()
			configtest.Must(t, err)
			seed.Trusted = trusted
			if _, err := seed.Read(t.Context(), nil); (err != nil) != refused {
				t.Errorf("%s\ngives %v", text, err)
			}
		}
		d.start(firstSeed(t, "small"))
	}
	if kept := string(configtest.Load(t, filepath.Join(d.dir, "last-good.json"))); strings.Contains(kept, "releaseURL") {
		t.Errorf("with a default in it, the next release would ask for a signature: %s", kept)
	}
}
