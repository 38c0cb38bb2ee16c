package cli

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"time"

	"github.com/spf13/cobra"

	"github.com/berth/berth/appliance/internal/tenant"
	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/internal/refusal"
)

// gatewayPollInterval keeps several commands that wait within a gateway's rate.
const gatewayPollInterval = time.Second

// A gateway is the backend of a tenant's commands.
type gateway struct {
	*tenant.Client
	cmd *cobra.Command
	url string
	// ca is the one that the user gave, if any.
	ca string
}

func newGateway(cmd *cobra.Command, token tenant.Token) (*gateway, error) {
	client, err := tenant.NewClient(token)
	return &gateway{client, cmd, token.URL, token.CA}, err
}

// carriedToken has no URL if the command goes by a state directory or a kubeconfig. A flag overrides the environment, and that overrides a login.
func carriedToken(cmd *cobra.Command) (token tenant.Token, err error) {
	switch carried := os.Getenv("BERTH_TOKEN"); {
	case cmd.Flags().Changed("kubeconfig") || cmd.Flags().Changed("state-dir"):
	case carried != "":
		if token, err = tenant.ParseToken(carried); err != nil {
			err = fmt.Errorf("BERTH_TOKEN: %w", err)
		}
	case os.Getenv("BERTH_STATE_DIR") == "":
		token, err = readLogin()
	}
	return token, err
}

// gatewayOf returns nil for a command that is meant for a daemon. At a gateway it refuses daemonFlags, which only a daemon understands.
func gatewayOf(cmd *cobra.Command, daemonFlags ...string) (*gateway, error) {
	token, err := carriedToken(cmd)
	if token.URL == "" || token.Direct() {
		return nil, err
	}
	g, err := newGateway(cmd, token)
	for _, flag := range daemonFlags {
		if err == nil && cmd.Flags().Changed(flag) {
			err = g.lacks("--" + flag)
		}
	}
	return g, err
}

func (g *gateway) lacks(what string) error {
	return fmt.Errorf("the gateway %s does not offer %s: to reach a daemon of your own, pass --state-dir or --kubeconfig", g.url, what)
}

// ask calls a route, with a message that is fit for a terminal if it is refused.
func ask[Out any](g *gateway, method, path string, input any) (Out, error) {
	out, err := tenant.Call[Out](g.cmd.Context(), g.Client, method, path, input)
	if refused, ok := errors.AsType[*refusal.Error](err); ok {
		refused.Message = printable(refused.Message)
	}
	return out, err
}

func procedure[Out any](g *gateway, nsid string, input any) (Out, error) {
	return ask[Out](g, http.MethodPost, "/xrpc/"+nsid, input)
}

// poll is waitFlags.poll, and goes on while the gateway is away or busy.
func (g *gateway) poll(flags *waitFlags, look func(context.Context) (step string, done bool, err error)) error {
	flags.interval = gatewayPollInterval
	return flags.poll(g.cmd, func(ctx context.Context) (string, bool, error) {
		step, done, err := look(ctx)
		if status := atproto.Status(err); !done && err != nil && (status == 0 || status >= http.StatusTooManyRequests) {
			return "still waiting: " + err.Error(), false, nil
		}
		return step, done, err
	})
}
