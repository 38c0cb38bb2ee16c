package signature_test

import (
	"strings"
	"testing"

	"github.com/berth/berth/appliance/config/configtest"
	"github.com/berth/berth/init/internal/signature"
	"github.com/berth/berth/init/internal/signature/signaturetest"
)

func TestVerify(t *testing.T) {
	message := []byte("a manifest")
	for _, kind := range []string{"ed25519", "ecdsa", "rsa"} {
		key := signaturetest.NewKey(t, kind)
		signed, err := key.Signer("one")(message)
		configtest.Must(t, err)
		keys := []string{configtest.Key(1), key.Public}
		configtest.Must(t, signature.Verify(message, signed, "one", keys))
		fromWindows := "\uFEFF" + strings.ReplaceAll(string(signed), "\n", "\r\n")
		configtest.Must(t, signature.Verify(message, []byte(fromWindows), "one", keys))

		configtest.WantError(t, signature.Verify(message[1:], signed, "one", keys), "changed after it was signed")
		configtest.WantError(t, signature.Verify(message, signed, "two", keys), `signed for "one"`)
		configtest.WantError(t, signature.Verify(message, signed, "one", keys[:1]), "does not trust")
		configtest.WantError(t, signature.Verify(message, signed, "one", nil), "does not trust")
		configtest.WantError(t, signature.Verify(message, signed[:100], "one", keys), "damaged")
	}
}

func FuzzVerify(f *testing.F) {
	key := signaturetest.NewKey(f, "ed25519")
	signed, err := key.Signer("one")([]byte("signed"))
	configtest.Must(f, err)
	f.Add(signed)
	f.Fuzz(func(t *testing.T, armored []byte) {
		if signature.Verify([]byte("never signed"), armored, "one", []string{key.Public}) == nil {
			t.Error("a message that nobody signed was accepted")
		}
	})
}
