//go:build linux

package main

import (
	"maps"
	"os"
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

// A release that lost sight of one of these would allow a rollback across its migration.
func TestBerthsOwnFormatsAreFound(t *testing.T) {
	found, err := formats(os.DirFS("../.."))
	configtest.Must(t, err)
	for _, name := range []string{"tables.kine", "tables.records", "tables.vault", "appliance/internal/state.format", "init/internal/firstboot.storeFormat"} {
		if found[name] < 1 {
			t.Errorf("%s is not among %v", name, found)
		}
	}
}
