package workload

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"testing"

	"github.com/berth/berth/components/iroh"
)

func TestIssuerOutlastsItsRelay(t *testing.T) {
	key, _ := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	for _, relay := range []string{"https://east.example.org/", "https://west.example.org/"} {
		issuer, err := NewIssuer(iroh.Ticket{Key: [32]byte{1}, Relays: []string{relay}}.Origin(), key)
		if want := (iroh.Ticket{Key: [32]byte{1}}).Origin() + issuerPath; err != nil || issuer.URI != want {
			t.Errorf("got %+v, %v; want %s", issuer, err, want)
		}
	}
}
