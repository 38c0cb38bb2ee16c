package tenant

import (
	"strings"
	"testing"
)

func FuzzParseToken(f *testing.F) {
	whole := Token{URL: "https://berth.example", Secret: "S", Address: "127.0.0.1:1", CA: "a\nb"}.Encode()
	for _, seed := range []string{whole, "\ufeff" + whole + "\r\n", whole[:len(whole)-3], Token{URL: "http://plain", Secret: "S"}.Encode(), tokenPrefix, ""} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		token, err := ParseToken(text)
		if err != nil {
			if strings.Trim(text, "\ufeff\r\n") == whole {
				t.Fatalf("%q is refused", text)
			}
			return
		}
		if again, err := ParseToken(token.Encode()); again != token || err != nil || token.Secret == "" || !strings.HasPrefix(token.URL, "https://") {
			t.Errorf("%q is read as %+v, and then as %+v: %v", text, token, again, err)
		}
	})
}
