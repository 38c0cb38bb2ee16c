package wire

import (
	"net/netip"
	"reflect"
	"strings"
	"testing"

	"github.com/berth/berth/components/link"
)

func sample() Token {
	return NewToken(link.Ticket{Peer: link.Peer{Key: link.Key{1}, Addrs: []netip.AddrPort{netip.MustParseAddrPort("192.0.2.1:18000")}}})
}

func TestTokenIsFoundAsPeoplePasteIt(t *testing.T) {
	token := sample()
	text := token.Text()
	for _, line := range []string{text, "\ufeff" + text + "\r\n", "echo " + text + " | berth node join", `"` + strings.ToUpper(text) + `"`} {
		if got, err := ParseToken(line); err != nil || !reflect.DeepEqual(got, token) {
			t.Errorf("%q gives %v", line, err)
		}
	}
	for line, want := range map[string]string{"": "berth node token", text[:30]: "cut short", text[:len(text)-8]: "cut short"} {
		if _, err := ParseToken(line); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), text[12:28]) {
			t.Errorf("%q gives %v, want %q and no part of the secret", line, err, want)
		}
	}
}

func FuzzParseToken(f *testing.F) {
	f.Add(sample().Text())
	f.Add(tokenPrefix + "..")
	f.Fuzz(func(t *testing.T, line string) {
		if token, err := ParseToken(line); err == nil {
			if again, err := ParseToken(token.Text()); err != nil || !reflect.DeepEqual(again, token) {
				t.Errorf("%q does not survive being written again: %v", line, err)
			}
		}
	})
}
