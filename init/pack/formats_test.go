//go:build linux

package main

import (
	"maps"
	"os"
	"slices"
	"testing"
	"testing/fstest"

	"github.com/berth/berth/appliance/config/configtest"
)

func TestFormats(t *testing.T) {
	source := fstest.MapFS{
		"appliance/a/a.go":      {Data: []byte(`package a; const (format = 2; keyVersion = 3; size = 4; apiVersion = "v1")`)},
		"appliance/a/a_test.go": {Data: []byte(`package a; const testFormat = 5`)},
		"components/b/b.go":     {Data: []byte(`package b; func f() { db.Migrate(ctx, "b", first, second) }`)},
		"init/README":           {},
	}
	got, err := formats(source)
	if want := map[string]int{"appliance/a.format": 2, "appliance/a.keyVersion": 3, "tables.b": 2}; err != nil || !maps.Equal(got, want) {
		t.Errorf("got %v, %v; want %v", got, err, want)
	}
	source["init/c.go"] = &fstest.MapFile{Data: []byte(`package c; func f() { db.Migrate(ctx, "c", steps...) }`)}
	_, err = formats(source)
	configtest.WantError(t, err, "list its steps one by one")
}

// A release that lost sight of one of these would allow a rollback across its migration, and one that gave it another name
// would copy all data before its trial.
func TestBerthsOwnFormatsKeepTheirNames(t *testing.T) {
	found, err := formats(os.DirFS("../.."))
	configtest.Must(t, err)
	known := []string{
		"appliance/api.InvitationFormat",
		"appliance/cli.loginVersion",
		"appliance/daemon.linkVersion",
		"appliance/internal/backup.applianceFormat",
		"appliance/internal/backup.format",
		"appliance/internal/backup.plainFormat",
		"appliance/internal/claims.format",
		"appliance/internal/gateway.keyVersion",
		"appliance/internal/grants.version",
		"appliance/internal/network.secretsVersion",
		"appliance/internal/nodes/agent.identityFormat",
		"appliance/internal/nodes/images.format",
		"appliance/internal/state.format",
		"appliance/internal/trade.keysVersion",
		"appliance/internal/volumemove.format",
		"components/ingress.backoffFormat",
		"components/kube.identityFormat",
		"components/link.grantVersion",
		"components/link.ticketVersion",
		"components/openbao/server.keysFormat",
		"components/qemu.format",
		"components/qemu.settingsFormat",
		"components/volume/store.format",
		"init/internal/disk.format",
		"init/internal/disk.mirroredFormat",
		"init/internal/firstboot.handedFormat",
		"init/internal/firstboot.storeFormat",
		"init/internal/hostnet/internal/clock.fileFormat",
		"init/internal/luks.tokenFormat",
		"init/internal/mirror.rosterFormat",
		"init/internal/restart.recordFormat",
		"init/internal/update.recordFormat",
		"init/internal/updatefile.format",
		"tables.addresses",
		"tables.definitions",
		"tables.invitations",
		"tables.kine",
		"tables.peers",
		"tables.plc",
		"tables.records",
		"tables.repos",
		"tables.roles",
		"tables.trade",
		"tables.vault",
		"tables.writer",
	}
	for _, name := range known {
		if found[name] < 1 {
			t.Errorf("%s is gone: if its constant has moved, list that in renamed", name)
		}
	}
	for name := range found {
		if !slices.Contains(known, name) {
			t.Errorf("%s is new: list it here if it is a new format, or in renamed if it has moved", name)
		}
	}
}
