package atproto

import (
	"context"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/bluesky-social/indigo/atproto/atcrypto"
	"github.com/bluesky-social/indigo/atproto/identity"
	"github.com/golang-jwt/jwt/v5"
)

func TestTimesOfAServiceToken(t *testing.T) {
	const caller, method = "did:web:caller.invalid", "com.example.call"
	key, err := atcrypto.GeneratePrivateKeyK256()
	if err != nil {
		t.Fatal(err)
	}
	public, _ := key.PublicKey()
	known := identity.NewMockDirectory()
	known.Insert(identity.Identity{DID: caller, Keys: map[string]identity.VerificationMethod{"atproto": {Type: "Multikey", PublicKeyMultibase: public.Multibase()}}})
	server := (&Network{directory: known}).NewServer([]string{"did:web:us"}, slog.Default())
	Procedure(server, method, http.StatusOK, func(_ context.Context, did string, _ struct{}) (string, error) { return did, nil })
	for _, test := range []struct {
		issued, expires time.Duration
		want            int
	}{
		{0, time.Hour, http.StatusOK}, {25 * time.Second, time.Hour, http.StatusOK},
		{-time.Minute, -10 * time.Second, http.StatusUnauthorized}, {time.Hour, 2 * time.Hour, http.StatusUnauthorized},
	} {
		token, err := jwt.NewWithClaims(jwt.GetSigningMethod("ES256K"), jwt.MapClaims{
			"iss": caller, "aud": "did:web:us", "lxm": method, "jti": "same", "iat": time.Now().Add(test.issued).Unix(), "exp": time.Now().Add(test.expires).Unix(),
		}).SignedString(key)
		if err != nil {
			t.Fatal(err)
		}
		request, answer := httptest.NewRequest(http.MethodPost, "/xrpc/"+method, strings.NewReader("{}")), httptest.NewRecorder()
		request.Header.Set("Authorization", "bearer "+token)
		if server.ServeHTTP(answer, request); answer.Code != test.want {
			t.Errorf("%+v: got %d %s", test, answer.Code, answer.Body)
		}
	}
}
