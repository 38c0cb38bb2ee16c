package claimstate

import (
	"fmt"

	"github.com/berth/berth/appliance/api"
)

// ForTenant returns a contract's status with a message for a tenant, if no bid has won. The contract's own message is
// for the operator, and names commands and settings that a tenant does not have.
func ForTenant(contract api.ComputeContractStatus) api.ComputeContractStatus {
	deal := contract.Contract
	bidding := contract.Phase == api.ContractRequesting && deal.RFP.URI != "" && deal.Accept.URI == "" && deal.Failure == ""
	if !bidding && deal.Outcome != api.OutcomeNoBids && deal.Outcome != api.OutcomeBidsDenied {
		return contract
	}
	contract.Message = advice(contract.Bids)
	if deal.Failure != "" {
		contract.Contract.Failure = contract.Message
	}
	return contract
}

// advice is about the bidder that got furthest.
func advice(bids []api.Bid) string {
	const another = "vouch for another bidder under Account in the web console, or ask the operator for one"
	if len(bids) == 0 {
		return "no bidder has been found: vouch for one under Account in the web console, or ask the operator for one"
	}
	switch bid := bids[0]; bid.Reason {
	case "", api.BidAsking:
		return "waiting for the bids"
	case api.BidNoOffering, api.BidWithdrawn, api.BidNoHeartbeat:
		return fmt.Sprintf("bidder %s is not selling now: wait, %s", bid.Bidder, another)
	case api.BidUnreadable, api.BidNoEndpoint, api.BidUnreachable, api.BidSilent, api.BidNoReceipt:
		return fmt.Sprintf("bidder %s does not answer: wait, %s", bid.Bidder, another)
	case api.BidExcluded:
		return fmt.Sprintf("bidder %s is passed over, as after a VM of its has failed: wait, %s", bid.Bidder, another)
	case api.BidTooSmall:
		return fmt.Sprintf("bidder %s sells no VM that large: have your pods request less, %s", bid.Bidder, another)
	case api.BidDenied:
		return fmt.Sprintf("bidder %s has made a bid, but you do not vouch for it: do so under Account in the web console", bid.Bidder)
	default:
		return fmt.Sprintf("bidder %s makes no offer that can be taken (%s): ask its owner, %s", bid.Bidder, bid.Refused, another)
	}
}
