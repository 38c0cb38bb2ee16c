package hostnet

import (
	"bytes"
	"testing"
)

func FuzzRDNSS(f *testing.F) {
	f.Add(append([]byte{25, 3, 0, 0, 0, 0, 0, 60}, bytes.Repeat([]byte{0xfd}, 16)...))
	f.Add(append([]byte{25, 4, 0, 0, 0xff, 0xff, 0xff, 0xff}, bytes.Repeat([]byte{1}, 24)...))
	f.Add([]byte{25, 255})
	f.Fuzz(func(t *testing.T, option []byte) {
		servers, lifetime := parseRDNSS(option)
		for _, server := range servers {
			if !server.Is6() || !bytes.Contains(option, server.AsSlice()) || lifetime < 0 {
				t.Errorf("%x gives %v for %s", option, server, lifetime)
			}
		}
	})
}
