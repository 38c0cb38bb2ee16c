//go:build linux

package accounts

import (
	"errors"
	"testing"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/components/atproto"
)

func TestRequestWaitsForAStartingRequester(t *testing.T) {
	running, errNotRunning, asked := new(atproto.Session), errors.New("not running"), 0
	a := Accounts{Session: func(api.RequesterRef) (*atproto.Session, error) {
		if asked++; asked < 3 {
			return nil, errNotRunning
		}
		return running, nil
	}}
	if _, err := a.awaitSession(t.Context(), api.RequesterRef{}, 0); !errors.Is(err, errNotRunning) {
		t.Errorf("without patience, got %v", err)
	}
	if got, err := a.awaitSession(t.Context(), api.RequesterRef{}, startPatience); got != running || err != nil {
		t.Errorf("with patience, got %v, %v", got, err)
	}
}
