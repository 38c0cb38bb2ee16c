package client

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/url"

	"github.com/berth/berth/appliance/api"
)

func contractPath(contract *api.ComputeContract) string {
	return "/namespaces/" + url.PathEscape(contract.Namespace) + "/computecontracts/" + url.PathEscape(contract.Name)
}

// PrepareContract stores the secrets of a contract that is yet to be made, and returns the public half of its SSH key.
func (c *Client) PrepareContract(ctx context.Context, contract *api.ComputeContract, secrets api.ContractSecrets) (api.SSHKey, error) {
	return send[api.SSHKey](ctx, c, http.MethodPut, contractPath(contract)+"/secrets", secrets)
}

// SSHKey returns the private half of a contract's SSH key.
func (c *Client) SSHKey(ctx context.Context, contract *api.ComputeContract) (api.SSHKey, error) {
	return call[api.SSHKey](ctx, c, http.MethodPost, contractPath(contract)+"/ssh-key", nil)
}

// StreamSSH sends input to the sshd of a contract's guest, and returns what that sends back.
func (c *Client) StreamSSH(ctx context.Context, contract *api.ComputeContract, input io.Reader) (io.ReadCloser, error) {
	// HTTP/2 ends a request by closing its body, and waits until that has ended the read. A pipe makes it so.
	body, feed := io.Pipe()
	go func() {
		_, err := io.Copy(feed, input)
		feed.CloseWithError(err)
	}()
	return c.open(ctx, http.MethodPost, contractPath(contract)+"/ssh", body)
}

// GuestLog opens the serial output of a guest that the daemon runs, as Logs does. The start of its id is enough.
func (c *Client) GuestLog(ctx context.Context, id string, tail int, follow bool) (io.ReadCloser, error) {
	return c.open(ctx, http.MethodGet, fmt.Sprintf("/guests/%s/log?tail=%d&follow=%t", url.PathEscape(id), tail, follow), nil)
}

// EndGuests destroys every guest that the daemon has sold, with its disk.
func (c *Client) EndGuests(ctx context.Context) (api.EndedGuests, error) {
	return call[api.EndedGuests](ctx, c, http.MethodDelete, "/guests", nil)
}

// Vouches lists whom the apps of a name vouch for, or all apps for "".
func (c *Client) Vouches(ctx context.Context, app string) (api.VouchList, error) {
	return call[api.VouchList](ctx, c, http.MethodGet, "/vouches?"+url.Values{"app": {app}}.Encode(), nil)
}

// SetVouch makes those apps vouch for a DID or a handle, or no longer.
func (c *Client) SetVouch(ctx context.Context, app, subject string, vouch bool) (api.VouchList, error) {
	method := http.MethodDelete
	if vouch {
		method = http.MethodPut
	}
	return call[api.VouchList](ctx, c, method, "/vouches?"+url.Values{"app": {app}, "subject": {subject}}.Encode(), nil)
}

// Offers lists the bidders that a requester finds. It is named as namespace/name.
func (c *Client) Offers(ctx context.Context, requester string) (api.OfferList, error) {
	return call[api.OfferList](ctx, c, http.MethodGet, "/offers?"+url.Values{"requester": {requester}}.Encode(), nil)
}

// CheckMarket tests the apps of a name, or all apps for "". Each writes one record to its repo.
func (c *Client) CheckMarket(ctx context.Context, app string) (api.AppCheckList, error) {
	return call[api.AppCheckList](ctx, c, http.MethodPost, "/market-checks?"+url.Values{"app": {app}}.Encode(), nil)
}
