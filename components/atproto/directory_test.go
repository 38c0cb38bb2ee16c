package atproto

import (
	"errors"
	"net/http"
	"net/http/httptest"
	"testing"
)

func TestADeletedDIDIsNotFoundAndAnOutageIsNot(t *testing.T) {
	for status, gone := range map[int]bool{http.StatusNotFound: true, http.StatusGone: true, http.StatusServiceUnavailable: false} {
		plc := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(status) }))
		t.Cleanup(plc.Close)
		network, err := NewNetwork(Access{PLCURL: plc.URL, Origins: []string{plc.URL}})
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(network.Close)
		if _, err := network.Identity(t.Context(), "did:plc:aaaaaaaaaaaaaaaaaaaaaaaa"); err == nil || errors.Is(err, ErrNotFound) != gone {
			t.Errorf("status %d: got %v", status, err)
		}
	}
}
