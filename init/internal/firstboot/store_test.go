package firstboot_test

import (
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/config/configtest"
	"github.com/berth/berth/init/internal/firstboot"
)

func (m *machine) boot(dir string, changed bool, problem string) firstboot.Outcome {
	m.t.Helper()
	data, err := m.read(m.t.Context())
	outcome := firstboot.Settle(dir, data, err)
	if outcome.Changed != changed || !strings.Contains(outcome.Problem, problem) || problem == "" && outcome.Problem != "" {
		m.t.Errorf("got changed %t and the problem %q, want %t and %q", outcome.Changed, outcome.Problem, changed, problem)
	}
	return outcome
}

func TestLastGoodConfigurationOverSeveralBoots(t *testing.T) {
	m, dir := newMachine(t), filepath.Join(t.TempDir(), "machine")
	if got := m.boot(dir, false, "not configured: no first-boot data was found"); !reflect.DeepEqual(got.Config, config.Default()) {
		t.Errorf("got %+v, want the defaults", got.Config)
	}
	text := userData("one") + "  postgres: {url: 'postgres://u:secret@db'}\n"
	m.iso("sr0", "cidata", files{"user-data": text, "network-config": network})
	good := m.boot(dir, true, "")
	if info, err := os.Stat(filepath.Join(dir, "last-good.json")); err != nil || info.Mode().Perm() != 0o600 {
		t.Errorf("got %v, %v; want a file that only root reads", info, err)
	}
	same := func(got firstboot.Outcome) {
		t.Helper()
		if !reflect.DeepEqual(got.Config, good.Config) || !reflect.DeepEqual(got.Network, good.Network) {
			t.Errorf("got %+v, want %+v", got, good)
		}
	}
	m.fat("sr0", "CIDATA", files{"user-data": configtest.Gzip(text + "# a comment\n"), "network-config": network})
	same(m.boot(dir, false, ""))
	m.iso("sr0", "cidata", files{"user-data": userData("two") + "  limit: {}\n"})
	same(m.boot(dir, false, `last good configuration is in use, because the new one is not usable: the cidata disk /dev/sr0: user-data: line 6`))
	m.detach("sr0")
	same(m.boot(dir, false, ""))

	m.iso("sr0", "cidata", files{"user-data": userData("two")})
	m.boot(dir, true, "")
	m.detach("sr0")
	if got := m.boot(dir, false, ""); got.Config.Hostname != "two" || got.Network != nil {
		t.Errorf("got %+v, want the second seed", got)
	}
}

func TestDamagedStoreIsReplacedAndNewerOneIsNot(t *testing.T) {
	m, dir := newMachine(t), t.TempDir()
	const newer = `{"format": 2, "config": "another shape"}`
	file := configtest.SaveIn(t, dir, "last-good.json", newer)
	m.boot(dir, false, "boot the newer image")
	m.iso("sr0", "cidata", files{"user-data": userData("one")})
	if got := m.boot(dir, true, "could not be kept"); got.Config.Hostname != "one" || string(configtest.Load(t, file)) != newer {
		t.Errorf("got %+v and the file %s, want the seed in use and the file untouched", got, configtest.Load(t, file))
	}
	configtest.SaveIn(t, dir, "last-good.json", `{"format": 1, "con`)
	_, err := firstboot.LastGood(dir)
	configtest.WantError(t, err, "is damaged")
	m.boot(dir, true, "")
	m.boot(dir, false, "")
}

func TestConfigurationThatALaterReleaseKeptOutlastsARollback(t *testing.T) {
	dir := t.TempDir()
	configtest.SaveIn(t, dir, "last-good.json", `{"format": 1, "config": {"hostname": "one", "later": true, "limits": {"memory": "1Gi", "later": 1},
		"ssh_authorized_keys": ["`+configtest.Key(1)+`"]}}`)
	got, err := firstboot.LastGood(dir)
	if err != nil || got.Config.Hostname != "one" || got.Config.Limits.Memory != 1<<30 || len(got.Config.SSHAuthorizedKeys) != 1 {
		t.Errorf("got %+v, %v; want every setting that this release knows", got, err)
	}
}
