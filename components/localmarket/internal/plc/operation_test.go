//go:build linux

package plc

import (
	"bytes"
	"encoding/json"
	"testing"
)

// An operation is stored and served as it is written again, which must read the same.
func FuzzParse(f *testing.F) {
	f.Add([]byte(`{"type": "plc_operation", "rotationKeys": ["did:key:z"], "services": {"a": {"type": "b", "endpoint": "c"}}, "prev": null}`))
	f.Add([]byte(`{"type": "plc_operation", "unknown": 1}`))
	f.Fuzz(func(t *testing.T, text []byte) {
		op, err := parse(text)
		if err != nil {
			return
		}
		stored, _ := json.Marshal(op)
		again, err := parse(stored)
		if served, _ := json.Marshal(again); err != nil || !bytes.Equal(served, stored) {
			t.Errorf("%s comes back as %s, %v", stored, served, err)
		}
	})
}
