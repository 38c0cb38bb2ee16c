package ingress

import (
	"log/slog"
	"net"
	"net/http"
	"testing"
	"time"
)

func TestIdleConnectionsKeepNobodyFromAPlainSite(t *testing.T) {
	listener, err := net.Listen("tcp4", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	site := Plain("http://"+listener.Addr().String(), listener, 4, slog.New(slog.DiscardHandler))
	defer site.Close()
	site.Serve(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	for caller := range 12 {
		client := &http.Client{Transport: new(http.Transport), Timeout: time.Minute}
		defer client.CloseIdleConnections()
		response, err := client.Get(site.Origin)
		if err != nil {
			t.Fatalf("caller %d: %v", caller, err)
		}
		response.Body.Close()
	}
}
