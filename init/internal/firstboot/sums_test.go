package firstboot

import (
	"encoding/hex"
	"strings"
	"testing"
)

func FuzzParseSums(f *testing.F) {
	f.Add(digest(nil) + "  user-data\r\n" + strings.ToUpper(digest(nil)) + " *./meta-data\n" + digest(nil)[1:] + "  short\n")
	f.Fuzz(func(t *testing.T, text string) {
		for name, sum := range parseSums([]byte(text)) {
			if raw, err := hex.DecodeString(sum); err != nil || len(raw) != 32 || !strings.Contains(strings.ToLower(text), sum) || strings.Contains(name, "\n") {
				t.Errorf("got %q for %q", sum, name)
			}
		}
	})
}
